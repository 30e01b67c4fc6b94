test('kernels',
     executable('test_kernels_gpu', 'test_kernels_gpu.c', dependencies: [harness_dep, candidates_dep],
                link_args: '-Wl,--wrap=mircuda_kernel_load,--wrap=mircuda_kernel_launch'),
     kwargs: gpu_test)
test('plans',
     executable('test_plans_gpu', 'test_plans_gpu.c', dependencies: [harness_dep, candidates_dep]),
     kwargs: gpu_test)
test('compile',
     executable('test_compile', 'test_compile.c', include_directories: test_includes,
                dependencies: [cmocka, ptx_scan_dep, reference_dep]),
     kwargs: host_test, priority: 1)
