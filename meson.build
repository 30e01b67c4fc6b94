project(
  'mircuda',
  'c',
  version: '0.2.0',
  meson_version: '>=0.61',
  default_options: ['c_std=c11', 'buildtype=debugoptimized', 'warning_level=2'],
)

cc = meson.get_compiler('c')
add_project_arguments('-D_GNU_SOURCE', '-Wshadow', '-Wno-missing-field-initializers', language: 'c')

math = cc.find_library('m')
threads = dependency('threads')
json = dependency('json-c', required: get_option('checkpoint'))
pcre2 = dependency('libpcre2-8', required: get_option('checkpoint'))
has_checkpoint = json.found() and pcre2.found()

public_includes = include_directories('include')

subdir('kernels_src')
subdir('lib')
if has_checkpoint and not meson.is_subproject()
  subdir('tools')
  subdir('python/mircuda')
  subdir('tests')
endif
