sources = [
  '__init__.py',
  '_checkpoint.py',
  '_config.py',
  '_keys.py',
  '_rope.py',
]
foreach source : sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(sources, pure: false, subdir: 'mircuda/_gguf')
endif
