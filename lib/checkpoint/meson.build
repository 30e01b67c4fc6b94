library_sources += files(
  'checkpoint.c',
  'file.c',
  'folder.c',
  'json_fields.c',
  'layer.c',
  'methods.c',
  'rules.c',
  'safetensors.c',
  'settings.c',
)
