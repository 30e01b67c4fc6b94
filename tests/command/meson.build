command_path = {
  'MIRCUDA_COMMAND': mircuda_command.full_path(),
  'MIRCUDA_OVERHEAD': mircuda_overhead.full_path(),
}

program = executable('test_command', ['test_command.c', '../checkpoint/fixture.c'],
                     dependencies: [cmocka, command_dep], include_directories: test_includes)
test('command', program, suite: 'host', protocol: 'tap', env: mock_env + command_path,
     depends: [mircuda_command, mircuda_overhead, mock_driver], timeout: 300)

program = executable('test_command_gpu', 'test_command_gpu.c',
                     dependencies: [cmocka, command_dep], include_directories: test_includes)
test('command', program, suite: 'gpu', protocol: 'tap', env: test_env + command_path,
     depends: mircuda_command, timeout: 300)
