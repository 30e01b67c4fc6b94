kernel_sources = files(
  'types.h',
)

embedded_kernels = custom_target(
  'embedded_kernels',
  input: kernel_sources,
  output: 'embedded_kernels.c',
  command: [import('python').find_installation(), files('embed.py'), '@OUTPUT@', '@INPUT@'],
)
