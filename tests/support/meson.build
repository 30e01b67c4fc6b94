cmocka = declare_dependency(
  dependencies: cmocka,
  link_whole: static_library('tap_skips', 'tap_skips.c'),
)
