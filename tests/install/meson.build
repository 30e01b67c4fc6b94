cmake = find_program('cmake', required: false)
install_env = {
  'BUILD': meson.project_build_root(),
  'SOURCE': meson.project_source_root(),
  'PREFIX': get_option('prefix'),
  'BINDIR': get_option('prefix') / get_option('bindir'),
  'LIBDIR': get_option('prefix') / get_option('libdir'),
  'VERSION': meson.project_version(),
  'CC': ' '.join(cc.cmd_array()),
  'CMAKE': cmake.found() ? cmake.full_path() : '',
}

program = executable('test_install', 'test_install.c',
                     dependencies: [cmocka, command_dep], include_directories: test_includes)
installed = [libmircuda.get_shared_lib(), libmircuda.get_static_lib(), mircuda_command]

# Users link without the sanitizers' libraries, which a library built with them would need.
if get_option('b_sanitize') == 'none'
  test('install', program, suite: 'host', protocol: 'tap', env: mock_env + install_env,
       depends: [installed, mock_driver], timeout: 600)
  test('install', program, args: 'gpu', suite: 'gpu', protocol: 'tap', env: test_env + install_env,
       depends: installed, timeout: 600)
endif
