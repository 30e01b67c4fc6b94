# How other builds find the library: as a Meson subproject, through pkg-config, or through CMake.
meson.override_dependency('mircuda', mircuda_dep, static: false)
meson.override_dependency(
  'mircuda',
  declare_dependency(include_directories: public_includes, link_with: libmircuda.get_static_lib()),
  static: true,
)

install_subdir('../../include/mircuda', install_dir: get_option('includedir'), install_tag: 'devel')

# Given the target itself, Meson would also require xxHash, which is compiled in.
import('pkgconfig').generate(
  name: 'mircuda',
  description: 'Quantized layers of language models on NVIDIA GPUs',
  libraries: ['-L${libdir}', '-lmircuda'],
  libraries_private: linked_libraries,
)

# Meson's cmake module would make CMake a requirement of every build.
cmake_values = {
  'version': meson.project_version(),
  'prefix': get_option('prefix'),
  'libdir': get_option('libdir'),
  'includedir': get_option('includedir'),
  'reader_libraries': has_checkpoint ? 'json-c;pcre2-8;' : '',
}
foreach name : ['mircuda-config.cmake', 'mircuda-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: cmake_values,
    install_dir: get_option('libdir') / 'cmake/mircuda',
    install_tag: 'devel',
  )
endforeach
