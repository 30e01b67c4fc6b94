checkpoint_fixture = declare_dependency(
  dependencies: [cmocka, mircuda_internal_dep],
  include_directories: test_includes,
  sources: 'fixture.c',
)

foreach name : ['blocks', 'config', 'files', 'gguf', 'layers', 'limits']
  program = executable(name + '_test', name + '_test.c', dependencies: checkpoint_fixture)
  test('checkpoint ' + name, program, suite: 'host', protocol: 'tap', env: test_env, timeout: 120)
endforeach

program = executable('fuzz_test', ['fuzz_test.c', 'fuzz.c'],
                     dependencies: [checkpoint_fixture, reference_dep])
test('checkpoint fuzz', program, suite: 'host', protocol: 'tap', env: test_env, timeout: 120)

# scripts/fuzz instruments the whole library and links libFuzzer. Elsewhere the entry points are
# only compiled, which gives the linter their flags.
fuzzing = get_option('c_args').contains('-fsanitize=fuzzer-no-link')
foreach name : ['gguf', 'safetensors', 'settings']
  build_target(
    'fuzz_' + name,
    ['libfuzzer.c', 'fuzz.c'],
    target_type: fuzzing ? 'executable' : 'static_library',
    build_by_default: false,
    c_args: '-DFUZZ_TARGET=FUZZ_' + name.to_upper(),
    link_args: '-fsanitize=fuzzer',
    dependencies: checkpoint_fixture,
  )
endforeach
