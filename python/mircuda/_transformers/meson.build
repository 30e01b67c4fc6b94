sources = [
  '__init__.py',
  '_adapters.py',
  '_checks.py',
  '_contents.py',
  '_download.py',
  '_experts.py',
  '_families.py',
  '_habits.py',
  '_load.py',
  '_mlx.py',
  '_names.py',
  '_placement.py',
  '_plain.py',
  '_quantizer.py',
  '_replace.py',
  '_sdpa.py',
  '_source.py',
  '_weight.py',
]
foreach source : sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(sources, pure: false, subdir: 'mircuda/_transformers')
endif
