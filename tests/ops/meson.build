jobs = static_library('jobs', 'jobs.c', dependencies: [cmocka, trial_dep],
                      include_directories: test_includes)

foreach name : ['property', 'formats', 'fusions', 'tokens', 'launch', 'dequantize', 'refusals']
  program = executable('test_@0@_gpu'.format(name), 'test_@0@_gpu.c'.format(name),
                       dependencies: [cmocka, trial_dep], include_directories: test_includes,
                       link_with: jobs)
  test(name, program, suite: 'gpu', protocol: 'tap', env: test_env, timeout: 1200)
endforeach
