library_sources += files(
  'block.c',
  'checkpoint.c',
  'file.c',
  'folder.c',
  'json_fields.c',
  'json_limits.c',
  'layer.c',
  'methods.c',
  'model.c',
  'rules.c',
  'safetensors.c',
  'settings.c',
)
