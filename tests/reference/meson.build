foreach name : ['attention', 'attention_judge', 'decode', 'linear', 'moe', 'trial']
  program = executable('test_' + name, 'test_@0@.c'.format(name),
                       dependencies: [cmocka, trial_dep], include_directories: test_includes)
  test('reference ' + name, program, suite: 'host', protocol: 'tap', env: mock_env,
       depends: mock_driver, timeout: 120)
endforeach
