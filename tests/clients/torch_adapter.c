/* Lets the CUDA build of PyTorch allocate through the real HIP runtime. This is not PyTorch's ROCm build.
 *
 * Memory, stream and event calls go to HIP, whose status codes and flags have CUDA's numbers. Kernel launches are
 * dropped. So PyTorch's own allocators, DataLoader and tensor sharing run, and none of ROCm's maths libraries do.
 * Both sets of headers come with the triton package, on which PyTorch depends. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define __HIP_PLATFORM_AMD__
/* Both sets of headers define dim3 and the vector types. */
#define dim3 hip_dim3
#define HIP_INCLUDE_HIP_AMD_DETAIL_HIP_VECTOR_TYPES_H
#include <hip/hip_runtime_api.h>
#undef dim3

#define CUDA_13 13000

/* These macros name the symbol in assembly, so that they need not repeat the headers' prototypes. */

/* A call with HIP's arguments. x86-64 passes up to six integers and pointers in registers, whatever their types. */
#define FORWARD_TO(name, hip_name) \
    int hip_for_##name(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) __asm__(#hip_name); \
    int adapt_##name(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) __asm__(#name); \
    int adapt_##name(uintptr_t a, uintptr_t b, uintptr_t c, uintptr_t d, uintptr_t e, uintptr_t f) \
    { \
        return hip_for_##name(a, b, c, d, e, f); \
    }
#define FORWARD(prefix, call) FORWARD_TO(prefix##call, hip##call)

/* A call that does nothing and succeeds. */
#define DROP(name) \
    int adapt_##name(void) __asm__(#name); \
    int adapt_##name(void) \
    { \
        return 0; \
    }

/* Devices and errors */

FORWARD(cuda, GetDeviceCount)
FORWARD(cuda, GetDevice)
FORWARD(cuda, SetDevice)
FORWARD(cuda, DeviceSynchronize)
FORWARD(cuda, GetLastError)
FORWARD(cuda, PeekAtLastError)
FORWARD(cu, DeviceGet)
FORWARD_TO(cuGetErrorString, hipDrvGetErrorString)
DROP(cuInit)
DROP(cuCtxSetCurrent)

cudaError_t cudaDriverGetVersion(int *version)
{
    *version = CUDA_13;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    hipDeviceProp_t hip;
    hipError_t status = hipGetDeviceProperties(&hip, device);
    if (status != hipSuccess)
        return (cudaError_t)status;
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = hip.totalGlobalMem,
        .multiProcessorCount = hip.multiProcessorCount,
        .maxThreadsPerBlock = hip.maxThreadsPerBlock,
        .maxThreadsPerMultiProcessor = hip.maxThreadsPerMultiProcessor,
        /* An NVIDIA generation that this build has kernels for, and its warp. */
        .major = 9,
        .warpSize = 32,
    };
    memcpy(properties->name, hip.name, sizeof hip.name);
    memcpy(properties->maxGridSize, hip.maxGridSize, sizeof hip.maxGridSize);
    memcpy(properties->maxThreadsDim, hip.maxThreadsDim, sizeof hip.maxThreadsDim);
    return cudaSuccess;
}

/* PyTorch asks only whether NVIDIA's optional features are there, such as fabric handles and GPUDirect. */
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    *value = 0;
    return CUDA_SUCCESS;
}

/* HIP has no contexts to create, so PyTorch is told that the device's is always active. */
CUresult cuCtxGetCurrent(CUcontext *context)
{
    static char only_context;
    *context = (CUcontext)&only_context;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = 1;
    return CUDA_SUCCESS;
}

/* Plain, pinned and pooled memory */

FORWARD(cuda, Malloc)
FORWARD(cuda, Free)
FORWARD(cuda, MemGetInfo)
FORWARD(cuda, Memcpy)
FORWARD(cuda, MemcpyAsync)
FORWARD(cuda, MemsetAsync)
FORWARD(cuda, HostRegister)
FORWARD(cuda, HostUnregister)
FORWARD_TO(cudaHostAlloc, hipHostMalloc)
FORWARD_TO(cudaFreeHost, hipHostFree)
FORWARD(cuda, MallocAsync)
FORWARD(cuda, FreeAsync)
FORWARD(cuda, DeviceGetDefaultMemPool)
FORWARD(cuda, MemPoolGetAttribute)
FORWARD(cuda, MemPoolSetAttribute)
FORWARD(cuda, MemPoolTrimTo)

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
{
    hipPointerAttribute_t hip = {0};
    hipError_t status = hipPointerGetAttributes(&hip, pointer);
    *attributes = (struct cudaPointerAttributes){.type = (enum cudaMemoryType)hip.type, .device = hip.device};
    return (cudaError_t)status;
}

/* Virtual memory, for expandable segments */

FORWARD(cu, MemAddressReserve)
FORWARD(cu, MemAddressFree)
FORWARD(cu, MemRelease)
FORWARD(cu, MemMap)
FORWARD(cu, MemUnmap)
FORWARD(cu, MemSetAccess)

static hipMemAllocationProp on_device(const CUmemAllocationProp *wanted)
{
    return (hipMemAllocationProp){
        .type = hipMemAllocationTypePinned,
        .location = {hipMemLocationTypeDevice, wanted->location.id},
    };
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size_bytes, const CUmemAllocationProp *wanted,
                     unsigned long long flags)
{
    hipMemAllocationProp hip = on_device(wanted);
    hipError_t status = hipMemCreate((hipMemGenericAllocationHandle_t *)handle, size_bytes, &hip, flags);
    /* ROCm 7 keeps the error for the next hipGetLastError. CUDA's driver calls do not, and this build counts on it. */
    if (status != hipSuccess)
        (void)hipGetLastError();
    return (CUresult)status;
}

CUresult cuMemGetAllocationGranularity(size_t *size_bytes, const CUmemAllocationProp *wanted,
                                       CUmemAllocationGranularity_flags option)
{
    hipMemAllocationProp hip = on_device(wanted);
    return (CUresult)hipMemGetAllocationGranularity(size_bytes, &hip, (hipMemAllocationGranularity_flags)option);
}

/* Sharing between processes. The handles of both are 64 opaque bytes, passed by value to open them. */

FORWARD(cuda, IpcGetMemHandle)
FORWARD(cuda, IpcCloseMemHandle)
FORWARD(cuda, IpcGetEventHandle)

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags)
{
    hipIpcMemHandle_t hip;
    memcpy(&hip, &handle, sizeof hip);
    return (cudaError_t)hipIpcOpenMemHandle(pointer, hip, flags);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t *event, cudaIpcEventHandle_t handle)
{
    hipIpcEventHandle_t hip;
    memcpy(&hip, &handle, sizeof hip);
    return (cudaError_t)hipIpcOpenEventHandle((hipEvent_t *)event, hip);
}

/* Streams and events */

FORWARD(cuda, DeviceGetStreamPriorityRange)
FORWARD(cuda, StreamCreateWithFlags)
FORWARD(cuda, StreamCreateWithPriority)
FORWARD(cuda, StreamIsCapturing)
FORWARD(cuda, StreamQuery)
FORWARD(cuda, StreamSynchronize)
FORWARD(cuda, StreamWaitEvent)
FORWARD(cuda, ThreadExchangeStreamCaptureMode)
FORWARD(cuda, EventCreateWithFlags)
FORWARD(cuda, EventDestroy)
FORWARD(cuda, EventQuery)
FORWARD(cuda, EventRecord)
FORWARD(cuda, EventSynchronize)
FORWARD_TO(cudaEventRecordWithFlags, hipEventRecord)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count)
{
    return (cudaError_t)hipStreamGetCaptureInfo((hipStream_t)stream, (hipStreamCaptureStatus *)status, id);
}

/* Kernels, which are NVIDIA's code */

DROP(__cudaGetKernel)
DROP(__cudaLaunchKernel)
DROP(__cudaPopCallConfiguration)
DROP(__cudaPushCallConfiguration)
DROP(cudaFuncSetAttribute)
DROP(cudaLaunchKernel)
DROP(cudaLaunchKernelExC)

/* NVIDIA's management library. PyTorch lists the device's other processes when it words an out-of-memory error. */

DROP(nvmlInit_v2)
DROP(nvmlDeviceGetHandleByPciBusId_v2)
DROP(nvmlDeviceGetNvLinkRemoteDeviceType)
DROP(nvmlDeviceGetNvLinkRemotePciInfo_v2)
DROP(nvmlSystemGetCudaDriverVersion_v2)

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes)
{
    *count = 0;
    return 0;
}

/* PyTorch looks up all its driver calls at once, also those that it will not make. */

static CUresult unsupported(void)
{
    fputs("torch_adapter: PyTorch made a driver call that is not adapted\n", stderr);
    return CUDA_ERROR_NOT_SUPPORTED;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result)
{
    void *adapted = dlsym(RTLD_DEFAULT, name);
    *function = adapted ? adapted : (void *)unsupported;
    if (result)
        *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}
