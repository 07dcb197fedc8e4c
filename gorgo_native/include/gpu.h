/* What base.h is to a processor, for the two GPU dialects: OpenCL C and CUDA. The maths templates
   follow it, with one lane. */
#include "common.h"

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)

#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
typedef double2 c128;
#else
typedef float f64; /* for the templates' sake; a kernel that needs float64 is refused */
#endif
typedef long i64;
typedef unsigned long u64;
typedef float2 c64;

#define GG_ENTRY(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define GG_STATIC static inline
#define GG_GLOBAL __global
#define GG_SHARED __local
#define GG_TABLE __constant
#define GG_IN_TABLE __constant
#define GG_THREAD get_local_id(0)
#ifdef POCL_DEVICE_ADDRESS_BITS
/* PoCL can skip a loop whose test of the thread's number is repeated beyond a barrier. Reading the
   number anew for each test keeps the optimiser from relating them. */
#define GG_THREAD_NUMBER const volatile u32
#else
#define GG_THREAD_NUMBER const u32
#endif
#define GG_GROUP get_group_id(0)
#define GG_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define GG_COMPARE_AND_SWAP atomic_cmpxchg
#define GG_LIBM32(name) name
#define GG_REINTERPRET(from, to, x) ((union { from old; to fresh; }){.old = (x)}.fresh)
#define GG_INF INFINITY
#define GG_NAN NAN

/* Comparing complex numbers gives a truth value for each part. */
#define GG_ALL all
#define GG_ANY any

#else

typedef double f64;
typedef long long i64;
typedef unsigned long long u64;

#define GG_ENTRY(threads) extern "C" __global__ void __launch_bounds__(threads)
#define GG_STATIC static __device__ inline
#define GG_GLOBAL
#define GG_SHARED __shared__
#define GG_TABLE static __device__ const
#define GG_IN_TABLE const
#define GG_THREAD threadIdx.x
#define GG_THREAD_NUMBER const u32
#define GG_GROUP blockIdx.x
#define GG_BARRIER __syncthreads()
#define GG_COMPARE_AND_SWAP atomicCAS
#define GG_LIBM32(name) name##f
#define GG_REINTERPRET(from, to, x) gg_reinterpret<to>((from)(x))
#define GG_INF __int_as_float(0x7f800000)
#define GG_NAN __int_as_float(0x7fc00000)
#define GG_ALL
#define GG_ANY

template <class To, class From> GG_STATIC To gg_reinterpret(From x) {
    To y;
    memcpy(&y, &x, sizeof y);
    return y;
}

template <class R> struct GgComplex {
    R x, y;
    __device__ GgComplex operator-() const { return {-x, -y}; }
    __device__ GgComplex operator+(GgComplex b) const { return {x + b.x, y + b.y}; }
    __device__ GgComplex operator-(GgComplex b) const { return {x - b.x, y - b.y}; }
    __device__ bool operator==(GgComplex b) const { return x == b.x && y == b.y; }
    __device__ bool operator!=(GgComplex b) const { return !(*this == b); }
};
typedef GgComplex<float> c64;
typedef GgComplex<double> c128;

#endif

typedef float f32;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;

#define GG_INLINE GG_STATIC
#define GG_LIBM64(name) name
#define GG_REAL(z) (z).x
#define GG_IMAG(z) (z).y
#define GG_LIKELY(x) (x)
#define GG_UNUSED __attribute__((unused))
#define GG_UNLIKELY(x) (x)
#define GG_UNROLL _Pragma("unroll")
#define GG_CLANG_HAS(builtin) 0
#define GG_HAS_AVX512 0
#define GG_HAS_FMA 1
#define GG_VECTOR_BYTES 0

GG_INLINE i64 gg_least(i64 a, i64 b) { return a < b ? a : b; }

/* Records the first bad index of a call, and gives one to go on with. */
GG_STATIC i64 gg_bad_index(GG_GLOBAL i64 *fault, i64 site, i64 index, i64 length) {
    if (GG_COMPARE_AND_SWAP((GG_GLOBAL int *)fault, 0, 1) == 0)
        fault[1] = site, fault[2] = index, fault[3] = length;
    return 0;
}
