sources = [
  '__init__.py',
  '_adapters.py',
  '_contents.py',
  '_families.py',
  '_load.py',
  '_placement.py',
  '_replace.py',
  '_sdpa.py',
]
foreach source : sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(sources, pure: false, subdir: 'mircuda/_transformers')
endif
