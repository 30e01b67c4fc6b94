harness = static_library(
  'harness',
  files('exact_bytes.c', 'gpu_main.c', 'jobs.c', 'kernel_cases.c', 'launching.c', 'mock_scenarios.c',
        'op_attention.c', 'op_fp8.c', 'op_harness.c', 'op_matrix.c', 'op_moe.c',
        'random_cases.c', 'sweep.c'),
  dependencies: [cmocka, trial_code_dep],
  include_directories: test_includes,
)
harness_dep = declare_dependency(dependencies: [cmocka, threads], link_with: harness,
                                 include_directories: test_includes)

gpu_test = {'suite': 'gpu', 'protocol': 'tap', 'env': test_env, 'timeout': 1200}
host_test = {'suite': 'host', 'protocol': 'tap', 'env': mock_env, 'timeout': 600}

test('8-bit bounds and exact data',
     executable('test_exact_bytes', 'test_exact_bytes.c', dependencies: [harness_dep, trial_dep]),
     kwargs: host_test)
