/* A stand-in for libascendcl, for tests only. It refuses a wrong order of calls, size or enum, and any leak.
 * Queued work runs only when its stream is waited for, so a missing wait or a buffer reused too soon gives wrong data.
 *
 * Each call is logged to $STAND_IN_DIR/calls.<device>. $STAND_IN_FAIL="FUNCTION N DEVICE" fails that device's Nth call.
 * A device has $STAND_IN_MEMORY bytes, and logs the most that it ever had in use when it is released.
 */
#include "cann.h"

API int PyGILState_Ensure(void);
API void PyGILState_Release(int);
API int PyRun_SimpleString(const char *);

#define MOST 8192
#define MOST_TENSORS 256
#define DEVICE_BIT ((uintptr_t)1 << 62)
#define NAME 96
#define ALIGNMENT 64

struct aclDataBuffer { void *address; size_t size; };
struct aclmdlDataset { size_t count; aclDataBuffer *buffers[MOST_TENSORS]; };
/* Its tensors are the inputs, the outputs, then the weights that have files of their own. */
struct aclmdlDesc { size_t inputs, outputs, weights, inner, embedded, sizes[MOST_TENSORS]; char words[MOST_TENSORS][NAME]; };
struct aclmdlConfigHandle {
  size_t type, work_size, optimisation, count;
  const char *path;
  void *work;
  struct { char name[NAME]; aclDataBuffer memory; } weights[MOST_TENSORS];
};
typedef struct {
  aclmdlDesc desc;
  char *path, *own[MOST_TENSORS];
  aclDataBuffer work, weights[MOST_TENSORS];
  size_t taken; /* by the load itself */
} Model;
typedef struct Task { int (*run)(void *); void *arguments; struct Task *next; } Task;

static struct { char *start; size_t size; } blocks[MOST];
static Model *models[MOST];
static Task *queue, **queue_end = &queue;
static int is_initialised, was_initialised, device = -1, held, allocations, matches, patience_ms, block_count;
static size_t used, peak;
/* Sessions on one device have a stream each. Those of the tests take turns, so one queue serves all. */
typedef struct { int stops_on_failure; } Stream;
static __thread int has_context;
static char message[512];

static const char *setting(const char *name, const char *otherwise) { return getenv(name) ? getenv(name) : otherwise; }

static void note(const char *what, const char *more) {
  char path[4096];
  snprintf(path, sizeof path, "%s/calls.%d", setting("STAND_IN_DIR", "/nonexistent"), device);
  FILE *file = fopen(path, "a");
  if (file) fprintf(file, "%s%s\n", what, more), fclose(file);
}

static size_t capacity(void) { return strtoull(setting("STAND_IN_MEMORY", "68719476736"), NULL, 10); }

static int has_room_for(size_t size) {
  if (used + size > capacity()) return 0;
  if ((used += size) > peak) peak = used;
  return 1;
}

API void stand_in_refuse(const char *function, const char *rule) {
  snprintf(message, sizeof message, "%s requires %s", function, rule);
  note("REFUSED ", message);
}

API int stand_in_enter(const char *function) {
  char name[64];
  int nth, where;
  note(function, "");
  if (!is_initialised || device < 0 || !has_context) return stand_in_refuse(function, "a device and a context"), 0;
  if (sscanf(setting("STAND_IN_FAIL", ""), "%63s %d %d", name, &nth, &where) == 3 && !strcmp(name, function) &&
      where == device && ++matches == nth)
    return snprintf(message, sizeof message, "EE9999: injected failure"), 0;
  return 1;
}

API char *stand_in_memory(const void *address, size_t size) {
  char *host = (char *)((uintptr_t)address ^ DEVICE_BIT);
  for (int i = 0; i < block_count; i++)
    if (blocks[i].start && blocks[i].start <= host && host + size <= blocks[i].start + blocks[i].size) return host;
  return NULL;
}

API int stand_in_kernel(const char *format, ...) {
  char call[8192], code[9216];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(call, sizeof call, format, arguments);
  va_end(arguments);
  snprintf(code, sizeof code, "__import__('importlib').import_module('tests.ascend.stand_ins.kernels').%s", call);
  int state = PyGILState_Ensure(), status = PyRun_SimpleString(code);
  PyGILState_Release(state);
  return status == 0;
}

API int stand_in_enqueue(aclrtStream stream, int (*run)(void *), const void *arguments, size_t size) {
  if (!stream || !((Stream *)stream)->stops_on_failure /* or a failed task would go unnoticed */) return 0;
  Task *task = *queue_end = (Task *)calloc(1, sizeof(Task));
  task->run = run, task->arguments = memcpy(malloc(size), arguments, size), queue_end = &task->next;
  return 1;
}

static void drop_task(void) {
  Task *task = queue;
  if (!(queue = task->next)) queue_end = &queue;
  free(task->arguments), free(task);
}

API int stand_in_pause(void) { return (patience_ms -= 2) > 0 && !usleep(2000); }
API int stand_in_allocations(void) { return allocations; }
API void stand_in_hold(int change) { held += change; }

API const char *aclGetRecentErrMsg() { return message[0] ? message : NULL; }
API const char *aclrtGetSocName() { return setting("STAND_IN_SOC", "Ascend910B3"); }

#define FAILURE ACL_ERROR_INVALID_PARAM

API aclError aclInit(const char *config) {
  if (was_initialised) return ACL_ERROR_REPEAT_INITIALIZE;
  REQUIRE(config == NULL);
  is_initialised = was_initialised = 1;
  return ACL_SUCCESS;
}

API aclError aclFinalize() {
  REQUIRE(is_initialised && device < 0);
  is_initialised = 0;
  note("aclFinalize", "");
  return ACL_SUCCESS;
}

API aclError aclrtGetDeviceCount(uint32_t *count) {
  REQUIRE(is_initialised);
  *count = atoi(setting("STAND_IN_NPUS", "8"));
  return ACL_SUCCESS;
}

API aclError aclrtSetDevice(int32_t index) {
  REQUIRE(is_initialised && index >= 0 && index < atoi(setting("STAND_IN_NPUS", "8")));
  if (device < 0) peak = matches = allocations = 0;
  device = index, has_context = 1;
  return ACL_SUCCESS;
}

API aclError aclrtResetDevice(int32_t index) {
  char bytes[32];
  ENTER();
  REQUIRE(index == device);
  REQUIRE(held == 0 /* or something has leaked */);
  sprintf(bytes, "%zu", peak), note("peak ", bytes), note("released", "");
  device = -1, has_context = 0;
  return ACL_SUCCESS;
}

API aclError aclrtGetCurrentContext(aclrtContext *context) {
  ENTER();
  *context = &device;
  return ACL_SUCCESS;
}

API aclError aclrtSetCurrentContext(aclrtContext context) {
  REQUIRE(context == &device && device >= 0);
  has_context = 1;
  return ACL_SUCCESS;
}

API aclError aclrtCreateStream(aclrtStream *stream) {
  ENTER();
  *stream = calloc(1, sizeof(Stream)), held++, patience_ms = 60000;
  return ACL_SUCCESS;
}

API aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode) {
  ENTER();
  REQUIRE(stream && mode == ACL_STOP_ON_FAILURE);
  ((Stream *)stream)->stops_on_failure = 1;
  return ACL_SUCCESS;
}

API aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t milliseconds) {
  ENTER();
  REQUIRE(stream && milliseconds > 0);
  for (patience_ms = milliseconds; queue; drop_task())
    if (queue->run(queue->arguments)) return patience_ms > 0 ? (aclError)FAILURE : ACL_ERROR_RT_STREAM_SYNC_TIMEOUT;
  return ACL_SUCCESS;
}

API aclError aclrtDestroyStream(aclrtStream stream) {
  ENTER();
  REQUIRE(stream && !queue /* or it would wait without a limit */);
  free(stream), held--;
  return ACL_SUCCESS;
}

API aclError aclrtDestroyStreamForce(aclrtStream stream) {
  ENTER();
  REQUIRE(stream);
  while (queue) drop_task();
  free(stream), held--;
  return ACL_SUCCESS;
}

API aclError aclrtGetMemInfo(aclrtMemAttr kind, size_t *spare, size_t *total) {
  ENTER();
  REQUIRE(kind == (strstr(aclrtGetSocName(), "310") ? ACL_DDR_MEM : ACL_HBM_MEM));
  *total = capacity(), *spare = *total - used;
  return ACL_SUCCESS;
}

API aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) {
  int i = 0;
  ENTER();
  while (i < MOST && blocks[i].start) i++;
  REQUIRE(size > 0 && policy == ACL_MEM_MALLOC_HUGE_FIRST && i < MOST);
  REQUIRE(has_room_for(size));
  blocks[i].start = (char *)memset(aligned_alloc(ALIGNMENT, size + -size % ALIGNMENT), 0xFF, size), blocks[i].size = size;
  *address = (void *)((uintptr_t)blocks[i].start ^ DEVICE_BIT), held++, allocations++;
  if (i >= block_count) block_count = i + 1;
  return ACL_SUCCESS;
}

API aclError aclrtFree(void *address) {
  int i = 0;
  ENTER();
  char *host = stand_in_memory(address, 1);
  while (i < MOST && blocks[i].start != host) i++;
  REQUIRE(host && i < MOST && !queue);
  for (int m = 0; m < MOST; m++) REQUIRE(!models[m] || models[m]->work.address != address);
  free(host), blocks[i].start = NULL, held--, used -= blocks[i].size;
  return ACL_SUCCESS;
}

/* It neither waits for the stream nor is ordered with it. */
API aclError aclrtMemcpy(void *target, size_t room, const void *source, size_t size, aclrtMemcpyKind kind) {
  char bytes[32];
  ENTER();
  REQUIRE(size > 0 && size <= room);
  REQUIRE(kind == ACL_MEMCPY_HOST_TO_DEVICE || kind == ACL_MEMCPY_DEVICE_TO_HOST || kind == ACL_MEMCPY_DEVICE_TO_DEVICE);
  if (kind != ACL_MEMCPY_DEVICE_TO_HOST) target = stand_in_memory(target, room);
  if (kind != ACL_MEMCPY_HOST_TO_DEVICE) source = stand_in_memory(source, size);
  REQUIRE(target && source && !(((uintptr_t)target | (uintptr_t)source) & DEVICE_BIT));
  memcpy(target, source, size);
  sprintf(bytes, "%zu", size), note("copied ", bytes);
  return ACL_SUCCESS;
}

typedef struct { char *target, *source; size_t size; } Copy;

static int run_copy(void *arguments) {
  Copy *copy = (Copy *)arguments;
  return !memcpy(copy->target, copy->source, copy->size);
}

API aclError aclrtMemcpyAsync(void *target, size_t room, const void *source, size_t size, aclrtMemcpyKind kind,
                              aclrtStream stream) {
  ENTER();
  Copy copy = {stand_in_memory(target, room), stand_in_memory(source, size), size};
  REQUIRE(kind == ACL_MEMCPY_DEVICE_TO_DEVICE && size > 0 && size <= room && copy.target && copy.source);
  REQUIRE((uintptr_t)target % ALIGNMENT == 0 && (uintptr_t)source % ALIGNMENT == 0);
  REQUIRE(stand_in_enqueue(stream, run_copy, &copy, sizeof copy));
  return ACL_SUCCESS;
}

static aclDataType type_named(const char *name) {
  static const struct { const char *name; aclDataType type; } types[] = {
      {"float32", ACL_FLOAT}, {"float16", ACL_FLOAT16}, {"int8", ACL_INT8}, {"int32", ACL_INT32}, {"uint8", ACL_UINT8},
      {"int16", ACL_INT16}, {"uint16", ACL_UINT16}, {"uint32", ACL_UINT32}, {"int64", ACL_INT64},
      {"uint64", ACL_UINT64}, {"float64", ACL_DOUBLE}, {"bool", ACL_BOOL}, {"bfloat16", ACL_BF16}};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++)
    if (!strcmp(name, types[i].name)) return types[i].type;
  return ACL_DT_UNDEFINED;
}

/* Reads what the stand-in atc wrote, and gives the size of the model's workspace, or 0.
 * As in GE, that has a block for each input and output beside those for the tensors inside. */
static size_t read_model(const char *path, aclmdlDesc *desc) {
  char header[256], soc[64];
  size_t work = 0;
  FILE *file = fopen(path, "rb");
  if (!file) return 0;
  if (fread(header, 256, 1, file) && !memcmp(header, "IMOD", 4) &&
      fscanf(file, "%63s %zu %zu %zu %zu %zu", soc, &desc->inputs, &desc->outputs, &desc->weights, &desc->inner,
             &desc->embedded) == 6 &&
      !strcmp(soc, aclrtGetSocName()) && desc->inputs + desc->outputs + desc->weights <= MOST_TENSORS)
    for (size_t i = 0; i < desc->inputs + desc->outputs + desc->weights; i++)
      if (fscanf(file, "%95s %zu", desc->words[i], &desc->sizes[i]) == 2 && i < desc->inputs + desc->outputs)
        work += desc->sizes[i];
  fclose(file);
  return work ? work + desc->inner : 0;
}

API aclError aclmdlQuerySize(const char *path, size_t *work, size_t *weights) {
  aclmdlDesc desc;
  ENTER();
  REQUIRE((*work = read_model(path, &desc)));
  *weights = desc.embedded;
  return ACL_SUCCESS;
}

/* A weight that was given no address is read from beside the model, into memory of this load's own. */
API aclError aclmdlLoadWithConfig(const aclmdlConfigHandle *config, uint32_t *id) {
  ENTER();
  REQUIRE(config->path && config->type == (config->work ? ACL_MDL_LOAD_FROM_FILE_WITH_MEM : ACL_MDL_LOAD_FROM_FILE));
  Model *model = (Model *)calloc(1, sizeof(Model));
  size_t needed = read_model(config->path, &model->desc), first = model->desc.inputs + model->desc.outputs;
  for (*id = 1; *id < MOST && models[*id];) ++*id;
  REQUIRE(needed && (!config->work || (config->work_size >= needed && stand_in_memory(config->work, config->work_size))));
  model->taken = model->desc.embedded;
  if (!config->work) model->taken += config->optimisation == ACL_WORKSPACE_MEM_OPTIMIZE_INPUTOUTPUT ? model->desc.inner : needed;
  REQUIRE(*id < 1024 /* as each model holds a stream */);
  for (size_t i = 0; i < model->desc.weights; i++) {
    size_t given = 0, size = model->desc.sizes[first + i];
    const char *name = model->desc.words[first + i];
    char path[4096];
    while (given < config->count && strcmp(config->weights[given].name, name)) given++;
    if (given < config->count) {
      REQUIRE((model->weights[i] = config->weights[given].memory).size >= size);
      continue;
    }
    snprintf(path, sizeof path, "%.*s/weight/%s", (int)(strrchr(config->path, '/') - config->path), config->path, name);
    FILE *file = fopen(path, "rb");
    REQUIRE(file && fread(model->own[i] = (char *)malloc(size), size, 1, file) && !fclose(file));
    model->taken += size;
  }
  REQUIRE(has_room_for(model->taken));
  model->path = strdup(config->path), model->work.address = config->work, model->work.size = config->work_size;
  models[*id] = model, held++;
  return ACL_SUCCESS;
}

API aclError aclmdlSetConfigOpt(aclmdlConfigHandle *config, aclmdlConfigAttr option, const void *value, size_t size) {
  ENTER();
  void *field = option == ACL_MDL_LOAD_TYPE_SIZET ? (void *)&config->type
              : option == ACL_MDL_PATH_PTR ? (void *)&config->path
              : option == ACL_MDL_WORKSPACE_ADDR_PTR ? (void *)&config->work
              : option == ACL_MDL_WORKSPACE_SIZET ? (void *)&config->work_size
              : option == ACL_MDL_WORKSPACE_MEM_OPTIMIZE ? (void *)&config->optimisation : NULL;
  REQUIRE(field && size == sizeof(void *));
  memcpy(field, value, size);
  return ACL_SUCCESS;
}

API aclError aclmdlSetExternalWeightAddress(aclmdlConfigHandle *config, const char *name, void *address, size_t size) {
  ENTER();
  REQUIRE(size % 32 == 0 && stand_in_memory(address, size) && strlen(name) < NAME && config->count < MOST_TENSORS);
  strcpy(config->weights[config->count].name, name);
  config->weights[config->count].memory.address = address, config->weights[config->count++].memory.size = size;
  return ACL_SUCCESS;
}

API aclError aclmdlUnload(uint32_t id) {
  ENTER();
  REQUIRE(id < MOST && models[id] && !queue);
  for (size_t i = 0; i < models[id]->desc.weights; i++) free(models[id]->own[i]);
  used -= models[id]->taken;
  free(models[id]->path), free(models[id]), models[id] = NULL, held--;
  return ACL_SUCCESS;
}

API aclError aclmdlGetDesc(aclmdlDesc *desc, uint32_t id) {
  ENTER();
  REQUIRE(desc && id < MOST && models[id]);
  *desc = models[id]->desc;
  return ACL_SUCCESS;
}

API size_t aclmdlGetNumInputs(aclmdlDesc *desc) { return desc->inputs; }
API size_t aclmdlGetNumOutputs(aclmdlDesc *desc) { return desc->outputs; }
API size_t aclmdlGetInputSizeByIndex(aclmdlDesc *desc, size_t i) { return desc->sizes[i]; }
API size_t aclmdlGetOutputSizeByIndex(aclmdlDesc *desc, size_t i) { return desc->sizes[desc->inputs + i]; }
API aclDataType aclmdlGetInputDataType(const aclmdlDesc *desc, size_t i) { return type_named(desc->words[i]); }
API aclDataType aclmdlGetOutputDataType(const aclmdlDesc *desc, size_t i) {
  return type_named(desc->words[desc->inputs + i]);
}

API aclError aclmdlAddDatasetBuffer(aclmdlDataset *dataset, aclDataBuffer *buffer) {
  ENTER();
  REQUIRE(dataset && buffer && dataset->count < MOST_TENSORS);
  dataset->buffers[dataset->count++] = buffer;
  return ACL_SUCCESS;
}

API aclError aclUpdateDataBuffer(aclDataBuffer *buffer, void *address, size_t size) {
  ENTER();
  REQUIRE(buffer);
  buffer->address = address, buffer->size = size;
  return ACL_SUCCESS;
}

typedef struct { const Model *model; char addresses[MOST_TENSORS * 20]; } Execution;

static int run_model(void *arguments) {
  Execution *execution = (Execution *)arguments;
  const Model *model = execution->model;
  if (model->work.address) memset(stand_in_memory(model->work.address, model->work.size), 0xFF, model->work.size);
  REQUIRE(stand_in_kernel("execute(r'''%s'''%s)", model->path, execution->addresses));
  return ACL_SUCCESS;
}

/* The addresses are read now, so the datasets may change while the model is queued. */
API aclError aclmdlExecuteAsync(uint32_t id, const aclmdlDataset *inputs, aclmdlDataset *outputs, aclrtStream stream) {
  char *seen[MOST_TENSORS];
  ENTER();
  REQUIRE(id < MOST && models[id]);
  Execution execution = {models[id], ""};
  const aclmdlDesc *desc = &models[id]->desc;
  size_t ports = desc->inputs + desc->outputs;
  REQUIRE(inputs->count == desc->inputs && outputs->count == desc->outputs);
  for (size_t i = 0; i < ports; i++) {
    aclDataBuffer buffer = *(i < desc->inputs ? inputs->buffers[i] : outputs->buffers[i - desc->inputs]);
    REQUIRE(buffer.size == desc->sizes[i] && (seen[i] = stand_in_memory(buffer.address, buffer.size)));
    for (size_t j = 0; i >= desc->inputs && j < i; j++) REQUIRE(seen[j] != seen[i]);
  }
  for (size_t i = 0; i < desc->weights; i++)
    seen[ports + i] = models[id]->own[i] ? models[id]->own[i] : stand_in_memory(models[id]->weights[i].address, 1);
  for (size_t i = 0; i < ports + desc->weights; i++)
    sprintf(execution.addresses + strlen(execution.addresses), ",%p", (void *)seen[i]);
  REQUIRE(stand_in_enqueue(stream, run_model, &execution, sizeof execution));
  return ACL_SUCCESS;
}

static void *create(const char *function, size_t size) { return stand_in_enter(function) ? held++, calloc(1, size) : NULL; }

static aclError destroy(const void *object) {
  REQUIRE(object);
  free((void *)object), held--;
  return ACL_SUCCESS;
}

API aclmdlDesc *aclmdlCreateDesc() { return (aclmdlDesc *)create(__func__, sizeof(aclmdlDesc)); }
API aclmdlDataset *aclmdlCreateDataset() { return (aclmdlDataset *)create(__func__, sizeof(aclmdlDataset)); }

API aclmdlConfigHandle *aclmdlCreateConfigHandle() {
  return (aclmdlConfigHandle *)create(__func__, sizeof(aclmdlConfigHandle));
}

API aclDataBuffer *aclCreateDataBuffer(void *address, size_t size) {
  aclDataBuffer *buffer = (aclDataBuffer *)create(__func__, sizeof(aclDataBuffer));
  if (buffer) buffer->address = address, buffer->size = size;
  return buffer;
}

API aclError aclmdlDestroyDesc(aclmdlDesc *desc) { return destroy(desc); }
API aclError aclmdlDestroyDataset(const aclmdlDataset *dataset) { return destroy(dataset); }
API aclError aclDestroyDataBuffer(const aclDataBuffer *buffer) { return destroy(buffer); }
API aclError aclmdlDestroyConfigHandle(aclmdlConfigHandle *config) { return destroy(config); }
