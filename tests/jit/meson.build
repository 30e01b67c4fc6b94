foreach name : ['cache', 'kernel']
  program = executable(
    name + '_test',
    name + '_test.c',
    dependencies: [cmocka, mircuda_internal_dep, mock_dep],
  )
  test('jit ' + name, program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)
endforeach

ptx_scan_dep = declare_dependency(dependencies: mircuda_internal_dep, link_args: '-Wl,--wrap=dlsym',
                                  sources: files('ptx_scan.c'))
program = executable('ptx_scan_test', 'ptx_scan_test.c', dependencies: [cmocka, ptx_scan_dep],
                     include_directories: test_includes)
test('jit ptx scan', program, suite: 'host', protocol: 'tap', env: mock_env, timeout: 120)

probe = executable('probe', 'probe.c', dependencies: [mircuda_dep, threads])
test(
  'jit process',
  executable(
    'process_test',
    'process_test.c',
    dependencies: cmocka,
    include_directories: [internal_includes, test_includes],
  ),
  depends: [probe, mock_driver, mock_nvrtc, mock_builtins],
  env: mock_env + {'PROBE': probe.full_path(), 'FAKE': mock_nvrtc.full_path(),
                   'BUILTINS': mock_builtins.full_path()},
  protocol: 'tap',
  suite: 'host',
  timeout: 120,
)
