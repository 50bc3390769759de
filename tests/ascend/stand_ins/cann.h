/* What the stand-in libraries share. With HUAWEI_HEADERS, the types, numbers and prototypes are Huawei's own. */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef HUAWEI_HEADERS
#include "third_party/acl/inc/acl/acl.h"
#include "third_party/acl/inc/acl/acl_mdl.h"
#include "third_party/acl/inc/acl/error_codes/rt_error_codes.h"
#include "third_party/hccl/inc/hccl/hccl.h"
#else
typedef int aclError;
typedef void *aclrtStream, *aclrtContext, *HcclComm;
typedef struct aclDataBuffer aclDataBuffer;
typedef struct aclmdlDataset aclmdlDataset;
typedef struct aclmdlDesc aclmdlDesc;
typedef struct aclmdlConfigHandle aclmdlConfigHandle;
typedef struct { char internal[4108]; } HcclRootInfo;
enum { ACL_SUCCESS, ACL_ERROR_INVALID_PARAM = 100000, ACL_ERROR_REPEAT_INITIALIZE = 100002 };
typedef enum { ACL_MEM_MALLOC_HUGE_FIRST } aclrtMemMallocPolicy;
enum { ACL_ERROR_RT_STREAM_SYNC_TIMEOUT = 507046, ACL_STOP_ON_FAILURE = 1 };
enum { ACL_MDL_LOAD_FROM_FILE = 1, ACL_MDL_LOAD_FROM_FILE_WITH_MEM, ACL_WORKSPACE_MEM_OPTIMIZE_INPUTOUTPUT = 1 };
typedef enum { ACL_DDR_MEM, ACL_HBM_MEM } aclrtMemAttr;
typedef enum { ACL_MEMCPY_HOST_TO_DEVICE = 1, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE } aclrtMemcpyKind;
typedef enum {
  ACL_MDL_LOAD_TYPE_SIZET = 1, ACL_MDL_PATH_PTR, ACL_MDL_WORKSPACE_ADDR_PTR = 7, ACL_MDL_WORKSPACE_SIZET,
  ACL_MDL_WORKSPACE_MEM_OPTIMIZE = 13
} aclmdlConfigAttr;
typedef enum {
  ACL_DT_UNDEFINED = -1, ACL_FLOAT, ACL_FLOAT16, ACL_INT8, ACL_INT32, ACL_UINT8, ACL_INT16 = 6, ACL_UINT16, ACL_UINT32,
  ACL_INT64, ACL_UINT64, ACL_DOUBLE, ACL_BOOL, ACL_BF16 = 27
} aclDataType;
typedef enum { HCCL_SUCCESS, HCCL_E_PARA } HcclResult;
typedef enum { HCCL_REDUCE_SUM, HCCL_REDUCE_PROD, HCCL_REDUCE_MAX, HCCL_REDUCE_MIN } HcclReduceOp;
typedef enum {
  HCCL_DATA_TYPE_INT8, HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_INT32, HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_FP32,
  HCCL_DATA_TYPE_INT64, HCCL_DATA_TYPE_UINT64, HCCL_DATA_TYPE_UINT8, HCCL_DATA_TYPE_UINT16, HCCL_DATA_TYPE_UINT32,
  HCCL_DATA_TYPE_FP64, HCCL_DATA_TYPE_BFP16
} HcclDataType;
#endif

#ifdef __cplusplus
#define API extern "C" /* so that a prototype other than Huawei's is an error, not an overload */
#else
#define API extern
#endif

/* Logs the call, and tells whether it may go on: a device is set in this thread, and no failure is due. */
API int stand_in_enter(const char *function);
API void stand_in_refuse(const char *function, const char *rule);
/* Device addresses are not the host's. This gives the host's, or null unless `size` bytes are allocated there. */
API char *stand_in_memory(const void *address, size_t size);
API int stand_in_kernel(const char *format, ...);
/* Queues a task with a copy of its arguments. It runs as late as it may: when the stream is waited for. */
API int stand_in_enqueue(aclrtStream stream, int (*task)(void *), const void *arguments, size_t size);
/* Sleeps a little, unless the wait for the stream has timed out. */
API int stand_in_pause(void);
API int stand_in_allocations(void);
API void stand_in_hold(int change);

#define REQUIRE(rule) do { if (!(rule)) { stand_in_refuse(__func__, #rule); return FAILURE; } } while (0)
#define ENTER() do { if (!stand_in_enter(__func__)) return FAILURE; } while (0)
