/* A stand-in for libhccl, for tests only. Members pass files through $STAND_IN_DIR, and must agree on every call. */
#include "cann.h"

#define FAILURE HCCL_E_PARA
#define MOST_RANKS 16

typedef struct { char name[64]; uint32_t size, rank, sent[MOST_RANKS], received[MOST_RANKS]; } Comm;
typedef struct { char function[32]; int type, reduction; uint64_t bytes; } Label;
typedef struct { const char *name; size_t size; int is_reduced; } Type;

static Type type_of(HcclDataType type) {
  static const struct { HcclDataType number; Type type; } types[] = {
      {HCCL_DATA_TYPE_INT8, {"int8", 1, 1}},     {HCCL_DATA_TYPE_INT16, {"int16", 2, 1}},
      {HCCL_DATA_TYPE_INT32, {"int32", 4, 1}},   {HCCL_DATA_TYPE_INT64, {"int64", 8, 1}},
      {HCCL_DATA_TYPE_FP16, {"float16", 2, 1}},  {HCCL_DATA_TYPE_FP32, {"float32", 4, 1}},
      {HCCL_DATA_TYPE_FP64, {"float64", 8, 0}},  {HCCL_DATA_TYPE_BFP16, {"bfloat16", 2, 1}},
      {HCCL_DATA_TYPE_UINT8, {"uint8", 1, 0}},   {HCCL_DATA_TYPE_UINT16, {"uint16", 2, 0}},
      {HCCL_DATA_TYPE_UINT32, {"uint32", 4, 0}}, {HCCL_DATA_TYPE_UINT64, {"uint64", 8, 0}}};
  Type unknown = {NULL, 0, 0};
  for (size_t i = 0; i < sizeof types / sizeof *types; i++)
    if (types[i].number == type) return types[i].type;
  return unknown;
}

static const char *operation_of(int reduction) {
  return reduction == HCCL_REDUCE_SUM ? "add" : reduction == HCCL_REDUCE_PROD ? "multiply"
       : reduction == HCCL_REDUCE_MAX ? "maximum" : reduction == HCCL_REDUCE_MIN ? "minimum" : NULL;
}

static Label label_of(const char *function, HcclDataType type, int reduction, uint64_t count) {
  Label label;
  memset(&label, 0, sizeof label);
  strcpy(label.function, function), label.type = type, label.reduction = reduction;
  label.bytes = count * type_of(type).size;
  return label;
}

static void path_of(char *path, const Comm *comm, uint32_t from, uint32_t to, uint32_t number) {
  snprintf(path, 4096, "%s/%s.%u.%u.%u", getenv("STAND_IN_DIR"), comm->name, from, to, number);
}

static int post(Comm *comm, uint32_t to, Label label, const char *data) {
  char path[4096], partial[4200];
  path_of(path, comm, comm->rank, to, comm->sent[to]++);
  snprintf(partial, sizeof partial, "%s.partial", path);
  FILE *file = fopen(partial, "wb");
  return file && fwrite(&label, sizeof label, 1, file) && fwrite(data, 1, label.bytes, file) == label.bytes &&
         !fclose(file) && !rename(partial, path);
}

/* Fails unless the sender's label is the same. */
static int take(Comm *comm, uint32_t from, Label label, char *data) {
  char path[4096];
  Label theirs;
  FILE *file = NULL;
  path_of(path, comm, from, comm->rank, comm->received[from]++);
  while (!(file = fopen(path, "rb")) && stand_in_pause()) continue;
  return file && fread(&theirs, sizeof theirs, 1, file) && !memcmp(&theirs, &label, sizeof label) &&
         fread(data, 1, label.bytes, file) == label.bytes && !fclose(file) && !unlink(path);
}

API const char *HcclGetErrorString(HcclResult code) { return code == HCCL_E_PARA ? "parameter error" : "unknown"; }

API HcclResult HcclGetRootInfo(HcclRootInfo *info) {
  static int made;
  ENTER();
  memset(info, 0x5A, sizeof *info);
  sprintf(info->internal, "group-%d-%d", (int)getpid(), made++);
  return HCCL_SUCCESS;
}

API HcclResult HcclCommInitRootInfo(uint32_t size, const HcclRootInfo *info, uint32_t rank, HcclComm *handle) {
  ENTER();
  REQUIRE(rank < size && size <= MOST_RANKS && info->internal[sizeof *info - 1] == 0x5A);
  REQUIRE(stand_in_allocations() == 0 /* as the 310P asks */);
  Comm *comm = (Comm *)calloc(1, sizeof(Comm));
  Label hello = label_of(__func__, HCCL_DATA_TYPE_INT8, size, 0);
  strcpy(comm->name, info->internal), comm->size = size, comm->rank = rank;
  for (uint32_t i = 0; i < size; i++) REQUIRE(post(comm, i, hello, comm->name));
  for (uint32_t i = 0; i < size; i++) REQUIRE(take(comm, i, hello, comm->name));
  *handle = comm, stand_in_hold(1);
  return HCCL_SUCCESS;
}

API HcclResult HcclCommDestroy(HcclComm comm) {
  ENTER();
  REQUIRE(comm);
  free(comm), stand_in_hold(-1);
  return HCCL_SUCCESS;
}

/* Every collective: a stretch of `send` goes to each member, and what arrives is stored or, with a reduction, merged. */
typedef struct { uint64_t counts[MOST_RANKS], starts[MOST_RANKS]; } Stretches;

static Stretches even(uint64_t count, uint64_t step) {
  Stretches stretches;
  for (int i = 0; i < MOST_RANKS; i++) stretches.counts[i] = count, stretches.starts[i] = i * step;
  return stretches;
}

typedef struct {
  const char *function;
  const void *send, *receive;
  Stretches out, in;
  HcclDataType type;
  int reduction;
  Comm *comm;
} Exchange;

static int run_exchange(void *arguments) {
  Exchange it = *(Exchange *)arguments;
  Type type = type_of(it.type);
  for (uint32_t i = 0; i < it.comm->size; i++) {
    Label label = label_of(it.function, it.type, it.reduction, it.out.counts[i]);
    const char *data = stand_in_memory(it.send, (it.out.starts[i] + it.out.counts[i]) * type.size);
    REQUIRE(data && post(it.comm, i, label, data + it.out.starts[i] * type.size));
  }
  for (uint32_t i = 0; i < it.comm->size; i++) {
    Label label = label_of(it.function, it.type, it.reduction, it.in.counts[i]);
    char *data = stand_in_memory(it.receive, (it.in.starts[i] + it.in.counts[i]) * type.size);
    REQUIRE(data);
    char *term = it.reduction >= 0 && i > 0 ? (char *)malloc(label.bytes) : NULL;
    REQUIRE(take(it.comm, i, label, term ? term : data + it.in.starts[i] * type.size));
    REQUIRE(!term || stand_in_kernel("reduce('%s', '%s', %zu, %p, %p)", operation_of(it.reduction), type.name,
                                     (size_t)it.in.counts[i], (void *)data, (void *)term));
    free(term);
  }
  return HCCL_SUCCESS;
}

static HcclResult exchange(const char *function, const void *send, Stretches out, const void *receive, Stretches in,
                           HcclDataType type, int reduction, HcclComm comm, aclrtStream stream) {
  Exchange it = {function, send, receive, out, in, type, reduction, (Comm *)comm};
  if (!stand_in_enter(function)) return FAILURE;
  REQUIRE(comm && type_of(type).size && send != receive);
  REQUIRE(reduction < 0 || (operation_of(reduction) && type_of(type).is_reduced));
  REQUIRE(stand_in_enqueue(stream, run_exchange, &it, sizeof it));
  return HCCL_SUCCESS;
}

API HcclResult HcclAllReduce(void *send, void *receive, uint64_t count, HcclDataType type, HcclReduceOp reduction,
                             HcclComm comm, aclrtStream stream) {
  return exchange(__func__, send, even(count, 0), receive, even(count, 0), type, reduction, comm, stream);
}

API HcclResult HcclReduceScatter(void *send, void *receive, uint64_t count, HcclDataType type, HcclReduceOp reduction,
                                 HcclComm comm, aclrtStream stream) {
  return exchange(__func__, send, even(count, count), receive, even(count, 0), type, reduction, comm, stream);
}

API HcclResult HcclAllGather(void *send, void *receive, uint64_t count, HcclDataType type, HcclComm comm,
                             aclrtStream stream) {
  return exchange(__func__, send, even(count, 0), receive, even(count, count), type, -1, comm, stream);
}

API HcclResult HcclAlltoAll(const void *send, uint64_t count, HcclDataType type, const void *receive,
                            uint64_t receive_count, HcclDataType receive_type, HcclComm comm, aclrtStream stream) {
  REQUIRE(count == receive_count && type == receive_type);
  return exchange(__func__, send, even(count, count), receive, even(count, count), type, -1, comm, stream);
}

API HcclResult HcclAlltoAllV(const void *send, const void *send_counts, const void *send_starts, HcclDataType type,
                             const void *receive, const void *receive_counts, const void *receive_starts,
                             HcclDataType receive_type, HcclComm comm, aclrtStream stream) {
  Stretches out, in;
  REQUIRE(comm && type == receive_type);
  size_t bytes = ((Comm *)comm)->size * sizeof(uint64_t);
  memcpy(out.counts, send_counts, bytes), memcpy(out.starts, send_starts, bytes);
  memcpy(in.counts, receive_counts, bytes), memcpy(in.starts, receive_starts, bytes);
  return exchange(__func__, send, out, receive, in, type, -1, comm, stream);
}

typedef struct { int is_send; char *data; Label label, receipt; uint32_t peer; Comm *comm; } Pass;

/* Send waits for its Recv, as HCCL's does. */
static int run_pass(void *arguments) {
  Pass it = *(Pass *)arguments;
  REQUIRE(it.is_send ? post(it.comm, it.peer, it.label, it.data) && take(it.comm, it.peer, it.receipt, it.data)
                     : take(it.comm, it.peer, it.label, it.data) && post(it.comm, it.peer, it.receipt, it.data));
  return HCCL_SUCCESS;
}

static HcclResult pass(int is_send, void *buffer, uint64_t count, HcclDataType type, uint32_t peer, Comm *comm,
                       aclrtStream stream) {
  Label label = label_of("pass", type, -1, count);
  Pass it = {is_send, stand_in_memory(buffer, label.bytes), label, label_of("receipt", type, -1, 0), peer, comm};
  REQUIRE(comm && it.data && label.bytes && peer < comm->size && peer != comm->rank);
  REQUIRE(stand_in_enqueue(stream, run_pass, &it, sizeof it));
  return HCCL_SUCCESS;
}

API HcclResult HcclSend(void *buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream) {
  ENTER();
  return pass(1, buffer, count, type, peer, (Comm *)comm, stream);
}

API HcclResult HcclRecv(void *buffer, uint64_t count, HcclDataType type, uint32_t peer, HcclComm comm, aclrtStream stream) {
  ENTER();
  return pass(0, buffer, count, type, peer, (Comm *)comm, stream);
}
