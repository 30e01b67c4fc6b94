// What NVRTC and the host give a kernel, so that clang-tidy can parse one without the toolkit.
#pragma clang system_header

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __grid_constant__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))

#include "common/types.h"

// One Config that suits every kernel: an asymmetric int4 layer on Hopper, with all fusions.
#define MIRCUDA_ARCH 90
struct Config {
    static constexpr int code_type = TYPE_U4, group = 128, scale_type = TYPE_BF16, zero_bits = 4,
                         fixed_zero = 0, super_type = TYPE_NONE, source = 0,
                         offset_type = TYPE_BF16, input_type = TYPE_BF16, operand_type = TYPE_BF16,
                         factor_group = 128, output_type = TYPE_BF16, gating = 1, activation = 1,
                         scoring = 2, tokens = 8, tiles = 2, row_warps = LINT_ROW_WARPS,
                         k_slices = 2, input_stages = LINT_STAGES, blocks = 1, batch = 4,
                         widths = 1, head_size = 128, query_heads = 4, rotary_size = 64,
                         angle_type = TYPE_F32, sink_type = TYPE_F32, slots = 8,
                         weight_type = TYPE_F32, experts = 128, expert_groups = 8, top_groups = 4,
                         choice_bias_type = TYPE_F32, expert_scale_type = TYPE_F32;
    static constexpr bool shared_scales = false, rounds_table = false, token_scales = false,
                          sums_supers = false, gather = true, norm = true, norm_adds_one = true,
                          residual = true, rounds_inner = true, scale_sums = true, grouped = false,
                          fused = true, alternates = false, is_split_k = true,
                          swapped = LINT_SWAPPED, staged_store = true, rotary_pairs = false,
                          soft_cap = true, renormalize = true, best_two = true,
                          rounds_scores = true, weighs_input = true, sorts = true;
};
#define WGMMA_FUNCTIONS                                                                            \
    template <int WIDTH>                                                                           \
    DEVICE void wgmma(SumFragment(&)[WIDTH], const u32(&)[4], u64, bool)                           \
    {                                                                                              \
    }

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
T __shfl_sync(unsigned mask, T value, int lane, int width = 32);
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
float __expf(float), rsqrtf(float), log1pf(float);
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
int __popc(unsigned), __ffs(unsigned), __clz(int);
int __float_as_int(float), __float2int_rn(float);
bool isnan(float), isfinite(float);
float fabsf(float), rintf(float), tanhf(float);
float fminf(float, float), fmaxf(float, float);
float __frcp_rn(float);
float copysignf(float, float), __fdiv_rn(float, float), __fmaf_ru(float, float, float);
float __double2float_ru(double);
double sqrt(double);
#pragma clang force_cuda_host_device end
