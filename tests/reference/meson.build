foreach name : ['decode', 'linear']
  program = executable('test_' + name, 'test_@0@.c'.format(name),
                       dependencies: [cmocka, trial_dep], include_directories: test_includes)
  test('reference ' + name, program, suite: 'host', protocol: 'tap', env: test_env)
endforeach
