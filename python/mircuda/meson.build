python = import('python').find_installation(required: get_option('python'))
has_python = python.found() and python.language_version().version_compare('>=3.10')
if has_python
  python_headers = python.dependency(required: get_option('python'))
  has_python = python_headers.found() and cc.has_header('Python.h', dependencies: python_headers)
endif
if not has_python
  assert(not get_option('python').enabled(), 'The Python package needs Python 3.10 and its headers')
  subdir_done()
endif

package_sources = [
  '__init__.py',
  '_attention.py',
  '_block.py',
  '_checkpoint.py',
  '_command.py',
  '_gpu.py',
  '_head.py',
  '_library.py',
  '_linear.py',
  '_matrix.py',
  '_module.py',
  '_moe.py',
  '_native.pyi',
  '_ops.py',
  '_packing.py',
  '_structs.py',
  '_warm.py',
  'py.typed',
]
installs_package = get_option('python').enabled()
package_dir = python.get_install_dir(pure: false) / 'mircuda'

# With these copies, the folder above this one in the build tree can be put on PYTHONPATH.
python_path = meson.current_build_dir() / '..'
foreach source : package_sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(package_sources, pure: false, subdir: 'mircuda')
endif
subdir('_generate')
subdir('_gguf')
subdir('_transformers')
subdir('_vllm')

# It holds the whole library, so that the package never meets a libmircuda.so of another version.
python_extension = shared_module(
  '_native',
  '_native.c',
  c_args: '-DPy_LIMITED_API=0x030a0000',
  dependencies: [python_headers.partial_dependency(compile_args: true, includes: true),
                 library_dependencies],
  include_directories: internal_includes,
  install: installs_package,
  install_dir: package_dir,
  install_tag: 'python-runtime',
  link_args: '-Wl,-Bsymbolic',
  link_whole: libmircuda.get_static_lib(),
  name_prefix: '',
  name_suffix: 'abi3.so',
)

# The command, likewise with the library inside.
python_program = executable(
  '_program',
  dependencies: [trial_code_dep, linked_libraries],
  install: installs_package,
  install_dir: package_dir,
  install_tag: 'python-runtime',
  link_with: [command_library, libmircuda.get_static_lib()],
  objects: mircuda_command.extract_all_objects(recursive: false),
)
alias_target('python-package', python_extension, python_program)
