example_paths = {
  'EXAMPLES': meson.project_build_root() / 'tools/examples',
  'SOURCE': meson.project_source_root(),
}

program = executable('test_examples', 'test_examples.c', 'decoder.c',
                     dependencies: [cmocka, command_dep], include_directories: test_includes)
test('examples', program, suite: 'host', protocol: 'tap', env: mock_env + example_paths,
     depends: [examples, mock_driver], timeout: 300)

program = executable('test_examples_gpu', 'test_examples_gpu.c', 'decoder.c',
                     dependencies: [cmocka, command_dep], include_directories: test_includes)
test('examples', program, suite: 'gpu', protocol: 'tap', env: test_env + example_paths,
     depends: examples, timeout: 300)
