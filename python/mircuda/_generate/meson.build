sources = [
  '__init__.py',
  '_chain.py',
  '_choice.py',
  '_cuda.py',
  '_decoder.py',
  '_entry.py',
  '_forward.py',
  '_glue.cu',
  '_glue.py',
  '_head.py',
  '_kv_cache.py',
  '_loop.py',
  '_refusal.py',
  '_request.py',
  '_router.py',
  '_stepper.py',
  '_steppers.py',
  '_stock.py',
]
foreach source : sources
  configure_file(input: source, output: source, copy: true)
endforeach
if installs_package
  python.install_sources(sources, pure: false, subdir: 'mircuda/_generate')
endif
