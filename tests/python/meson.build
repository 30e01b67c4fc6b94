# Python cannot load an extension that needs a sanitizer's library.
if not has_python or get_option('b_sanitize') != 'none'
  subdir_done()
endif

pytest = find_program('run.sh')
python_env = {'PYTHONPATH': python_path, 'CC': ' '.join(cc.cmd_array())}

with_vllm = {'PYTHONPATH': python_path + ':' + meson.project_source_root() / '.deps/vllm'}
parts = {'package': '--ignore=test_install.py', 'install': 'test_install.py', 'vllm': 'vllm_plugin'}

# These run side by side, where OpenMP's threads would spin for each other's cores.
one_thread = {'OMP_NUM_THREADS': '1'}

foreach name, files : parts
  test(
    'python ' + name,
    pytest,
    args: ['--mock', files],
    depends: [python_extension, python_program, mock_driver, mock_decoder],
    env: mock_env + python_env + one_thread + (name == 'vllm' ? with_vllm : {}),
    priority: 1,
    protocol: 'tap',
    suite: 'host',
    timeout: 2400,
  )
endforeach

test(
  'python',
  pytest,
  depends: [python_extension, python_program],
  env: test_env + python_env,
  protocol: 'tap',
  suite: 'gpu',
  timeout: 2400,
)
