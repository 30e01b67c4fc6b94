jobs = static_library('jobs', 'dice.c', 'exercise.c', 'exercise_fp8.c', 'exercise_matrix.c',
                      'exercise_mixture.c', 'jobs.c', 'launching.c', 'repertoire.c', 'sweep.c',
                      dependencies: [cmocka, trial_code_dep], include_directories: test_includes)

foreach name : ['property', 'formats', 'fusions', 'tokens', 'launch', 'dequantize', 'refusals',
                'router', 'experts', 'moe', 'moe_launch', 'moe_property', 'fp8', 'head']
  program = executable('test_@0@_gpu'.format(name), 'test_@0@_gpu.c'.format(name),
                       dependencies: [cmocka, trial_dep], include_directories: test_includes,
                       link_with: jobs)
  test(name, program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200)
endforeach

# The first fills the GPU's memory and the second measures it, so they run alone.
foreach name, alone : {'large': true, 'soak': true, 'operations_property': false}
  program = executable('test_@0@_gpu'.format(name), 'test_@0@_gpu.c'.format(name),
                       dependencies: [cmocka, threads, trial_dep],
                       include_directories: test_includes, link_with: jobs)
  test(name, program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200,
       is_parallel: not alone)
endforeach

program = executable('test_kernels_gpu', 'test_kernels_gpu.c', dependencies: [cmocka, rivals_dep],
                     include_directories: test_includes, link_with: jobs,
                     link_args: '-Wl,--wrap=mircuda_kernel_load,--wrap=mircuda_kernel_launch')
test('kernels', program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200)

program = executable('test_plans_gpu', 'test_plans_gpu.c', dependencies: [cmocka, rivals_dep],
                     include_directories: test_includes, link_with: jobs)
test('plans', program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200)

program = executable('test_surroundings_gpu', 'test_surroundings_gpu.c', 'rigs.c',
                     dependencies: [cmocka, mircuda_internal_dep, trial_code_dep],
                     include_directories: test_includes, link_with: jobs)
test('surroundings', program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200)

program = executable('test_moe_mock', 'test_moe_mock.c', dependencies: [cmocka, trial_dep, mock_dep],
                     link_with: jobs)
test('moe', program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 300)

test('fp8 and head refusals',
     executable('test_fp8_head_refusals', 'test_fp8_head_refusals.c',
                dependencies: [cmocka, mock_dep, trial_dep]),
     suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)

test('compile',
     executable('test_compile', 'test_compile.c', include_directories: test_includes,
                dependencies: [cmocka, ptx_scan_dep, reference_dep]),
     suite: 'host', protocol: 'tap', env: mock_env, timeout: 600, priority: 1)

foreach name, dependency : {'failures': faults_dep, 'devices': mock_dep, 'threads': mock_dep,
                            'surroundings': mock_dep}
  program = executable('test_' + name, 'test_@0@.c'.format(name), 'tours.c',
                       dependencies: [cmocka, mircuda_internal_dep, dependency])
  test(name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 300)
endforeach
