test('tune',
     executable('test_tune', 'test_tune.c',
                dependencies: [harness_dep, trial_code_dep, mircuda_internal_dep, mock_dep],
                link_args: '-Wl,--wrap=mircuda_kernel_launch'),
     kwargs: host_test)
test('tune',
     executable('test_tune_gpu', 'test_tune_gpu.c',
                dependencies: [harness_dep, trial_code_dep, mircuda_internal_dep]),
     kwargs: gpu_test)
