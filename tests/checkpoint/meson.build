foreach name : ['blocks', 'files', 'layers']
  program = executable(
    name + '_test',
    [name + '_test.c', 'fixture.c'],
    dependencies: [cmocka, mircuda_internal_dep],
    include_directories: test_includes,
  )
  test('checkpoint ' + name, program, suite: 'host', protocol: 'tap', env: test_env)
endforeach
