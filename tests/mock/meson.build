mock_driver = shared_library(
  'cuda',
  files('core.c', 'memory.c', 'modules.c', 'streams.c'),
  dependencies: threads,
  gnu_symbol_visibility: 'hidden',
  include_directories: internal_includes,
  soversion: '1',
)

# For tests that include "mock/mock.h". One that only needs a driver says `depends: mock_driver`.
mock_dep = declare_dependency(include_directories: test_includes, link_with: mock_driver)

# The reference's decoder, for tests/python/emulation.py, which finds it beside the mock.
mock_decoder = shared_library(
  'decoder',
  files('../../tools/reference/decode.c', '../../tools/reference/elements.c',
        '../../tools/reference/gguf.c'),
  dependencies: reference_dependencies,
  include_directories: [tools_includes, '../../kernels_src'],
)

# The user's own library path may be what leads to NVRTC.
library_path = run_command('printenv', 'LD_LIBRARY_PATH', check: false).stdout().strip()
mock_env = test_env + {
  'MIRCUDA_CACHE_ONLY': '0',
  'MIRCUDA_NO_CHAINING': '0',
  'MIRCUDA_PORTABLE': '0',
  'LD_LIBRARY_PATH': meson.current_build_dir() + (library_path == '' ? '' : ':' + library_path),
}

# The builtins are known by their soname, here of a version that no machine has.
mock_nvrtc = shared_module('mock_nvrtc', 'nvrtc.c', dependencies: cc.find_library('dl'))
mock_builtins = shared_module('mock_builtins', objects: mock_nvrtc.extract_objects('nvrtc.c'),
                              dependencies: cc.find_library('dl'),
                              link_args: '-Wl,-soname,libnvrtc-builtins.so.12.99')

# For tests that include "mock/faults.h".
wraps = []
foreach name : ['malloc', 'calloc', 'reallocarray', 'strdup', 'asprintf', 'pthread_create',
                'mc_disk_read', 'mc_compile']
  wraps += '-Wl,--wrap=' + name
endforeach
faults_dep = declare_dependency(
  dependencies: [mircuda_internal_dep, mock_dep],
  link_args: wraps,
  sources: files('faults.c'),
)
