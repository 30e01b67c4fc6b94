sources = [
  '__init__.py',
  '_attention.py',
  '_config.py',
  '_experts.py',
  '_feeding.py',
  '_fusion.py',
  '_gguf.py',
  '_linear.py',
  '_loading.py',
  '_log.py',
  '_method.py',
  '_options.py',
  '_reloading.py',
  '_runner.py',
  '_stages.py',
  '_stand_ins.py',
  '_stock.py',
  '_weights.py',
]
foreach source : sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(sources, pure: false, subdir: 'mircuda/_vllm')
endif
