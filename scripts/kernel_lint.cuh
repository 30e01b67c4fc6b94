// What NVRTC and the host give a kernel, so that clang-tidy can parse one without the toolkit.
#pragma clang system_header

// One spec that suits every kernel: an asymmetric int4 layer on Hopper, with all fusions.
#define MIRCUDA_ARCH 90
#define SPEC_CODE_TYPE TYPE_U4
#define SPEC_GROUP 128
#define SPEC_SCALE_TYPE TYPE_BF16
#define SPEC_ZERO_BITS 4
#define SPEC_FIXED_ZERO 0
#define SPEC_OFFSET_TYPE TYPE_BF16
#define SPEC_SHARED_SCALES 0
#define SPEC_INPUT_TYPE TYPE_BF16
#define SPEC_OPERAND_TYPE TYPE_BF16
#define SPEC_OUTPUT_TYPE TYPE_BF16
#define SPEC_ALIGNED 1
#define SPEC_GATHER 1
#define SPEC_NORM 1
#define SPEC_FUSED 1
#define SPEC_ALTERNATES 0
#define SPEC_GATING GATING_PAIRED
#define SPEC_ACTIVATION ACTIVATION_SILU
#define SPEC_RESIDUAL 1
#define SPEC_SCALE_SUMS 1
#define SPEC_FACTOR_GROUP 128
#define SPEC_GROUPED 0
#define SPEC_ROUNDS_INNER 1
#define SPEC_TOKENS 8
#define SPEC_TILES 2
#define SPEC_TEAMS 2
#define SPEC_ROW_WARPS 1
#define SPEC_INPUT_STAGES 2
#define SPEC_SPLIT 2
#define SPEC_WARPGROUPS 2
#define SPEC_BLOCKS 1
#define SPEC_BATCH 4
#define SPEC_WIDTHS 1
#define SPEC_OUTBOX 1
#ifndef SPEC_SWAPPED
#define SPEC_SWAPPED 0
#endif
#define SPEC_SLOTS 8
#define SPEC_EXPERTS 128
#define SPEC_EXPERT_GROUPS 8
#define SPEC_TOP_GROUPS 4
#define SPEC_BEST_TWO 1
#define SPEC_SIGMOID 1
#define SPEC_RENORMALIZE 1
#define SPEC_ROUNDS_SCORES 1
#define SPEC_WEIGHT_TYPE TYPE_F32
#define SPEC_CHOICE_BIAS_TYPE TYPE_F32
#define SPEC_EXPERT_SCALE_TYPE TYPE_F32
#define SPEC_WEIGHS_INPUT 1
#define SPEC_SORTS 1
#define WGMMA_FUNCTIONS                                                                            \
    template <int WIDTH>                                                                           \
    DEVICE void wgmma(AccumFragment(&)[WIDTH], const u32(&)[4], u64, bool)                         \
    {                                                                                              \
    }

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

// clang-format off
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct uint2 { unsigned x, y; };
struct uint3 { unsigned x, y, z; };
struct uint4 { unsigned x, y, z, w; };
// clang-format on
extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;

#pragma clang force_cuda_host_device begin
template <class A, class B>
auto min(A a, B b) -> decltype(a + b);
template <class A, class B>
auto max(A a, B b) -> decltype(a + b);
template <class T>
T __shfl_sync(unsigned mask, T value, int lane);
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes);
template <class T, class Value>
T atomicMax(T *, Value);
template <class T, class Value>
T atomicOr(T *, Value);
void __syncwarp();
__attribute__((const)) bool __isShared(const void *);
unsigned long __cvta_generic_to_shared(const void *);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __funnelshift_r(unsigned, unsigned, unsigned);
unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
float __expf(float), rsqrtf(float);
float __fdividef(float, float), __fmul_rn(float, float);
float fmaf(float, float, float);
template <class T>
T __shfl_down_sync(unsigned mask, T value, int lanes);
template <class T>
T __reduce_max_sync(unsigned mask, T value);
template <class T, class Value>
T atomicAdd(T *, Value);
template <class T>
T __shfl_up_sync(unsigned mask, T value, int lanes);
template <class T>
T __reduce_min_sync(unsigned mask, T value);
template <class T>
T __reduce_add_sync(unsigned mask, T value);
unsigned __ballot_sync(unsigned mask, bool value);
int __ffs(unsigned);
int __float_as_int(float);
bool isnan(float), isfinite(float);
float fabsf(float);
float fminf(float, float), fmaxf(float, float);
float __frcp_rn(float);
float copysignf(float, float), __fdiv_rn(float, float), __fmaf_ru(float, float, float);
float __double2float_ru(double);
double sqrt(double);
#pragma clang force_cuda_host_device end
