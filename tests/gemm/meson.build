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
test('search',
     executable('test_search', 'test_search.c', dependencies: [harness_dep, candidates_dep],
                c_args: '-DTUNE_FOLDER="@0@"'.format(meson.project_source_root() / 'tools/tune')),
     kwargs: host_test)
