library_sources = files(
  'gemm/cost.c',
  'gemm/cost_table.c',
  'gemm/family.c',
  'gemm/hardware.c',
  'gemm/launch.c',
  'gemm/mma_sync.c',
  'gemm/plan.c',
  'gemm/prepare.c',
  'gemm/problem.c',
  'gemm/search.c',
  'gemm/spec.c',
  'gemm/wgmma.c',
  'gemm/winners.c',
  'jit/compiler.c',
  'jit/disk_cache.c',
  'jit/kernel_cache.c',
  'jit/launch.c',
  'jit/spec.c',
  'moe/block.c',
  'moe/direct.c',
  'moe/expert_gemms.c',
  'moe/experts.c',
  'moe/grouped.c',
  'moe/layer.c',
  'moe/layer_run.c',
  'moe/paths.c',
  'moe/router.c',
  'moe/routing.c',
  'ops/attention.c',
  'ops/checks.c',
  'ops/dequantize.c',
  'ops/fp8.c',
  'ops/head.c',
  'ops/linear.c',
  'runtime/buffer.c',
  'runtime/device.c',
  'runtime/driver.c',
  'runtime/dtype.c',
  'runtime/error.c',
  'runtime/graph.c',
  'runtime/parallel.c',
  'runtime/pool.c',
  'runtime/staging.c',
  'runtime/stream.c',
  'runtime/thread_pool.c',
  'tune/agreement.c',
  'tune/candidates.c',
  'tune/contest.c',
  'tune/tune.c',
  'tune/workload.c',
  'weights/bank.c',
  'weights/columns.c',
  'weights/formats.c',
  'weights/gguf_types.c',
  'weights/layout.c',
  'weights/source.c',
  'weights/vector.c',
  'weights/weights.c',
)
linked_libraries = [cc.find_library('dl'), math, threads]
if has_checkpoint
  subdir('checkpoint')
  linked_libraries += [json, pcre2]
endif
xxhash = declare_dependency(
  compile_args: '-DXXH_INLINE_ALL',
  dependencies: dependency('libxxhash').partial_dependency(compile_args: true, includes: true),
)
library_dependencies = [linked_libraries, xxhash]

internal_includes = [public_includes, include_directories('.', '../kernels_src')]

libmircuda = both_libraries(
  'mircuda',
  library_sources,
  embedded_kernels,
  c_args: [
    '-DMIRCUDA_VERSION="@0@"'.format(meson.project_version()),
    '-DMIRCUDA_NVRTC_DIR="@0@"'.format(get_option('nvrtc_dir')),
    '-Wno-psabi', # the launch wrappers pass an over-aligned struct, but only within the library
  ],
  dependencies: library_dependencies,
  gnu_symbol_visibility: 'hidden',
  include_directories: internal_includes,
  install: true,
  soversion: '0.2', # the last release that programs had to be compiled again for
  version: meson.project_version(),
)

mircuda_dep = declare_dependency(
  include_directories: public_includes,
  link_with: libmircuda.get_shared_lib(),
)

# For tests and tools that reach below the public API.
mircuda_internal_dep = declare_dependency(
  dependencies: library_dependencies,
  include_directories: internal_includes,
  link_with: libmircuda.get_static_lib(),
)

subdir('package')
