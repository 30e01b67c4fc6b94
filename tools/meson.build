tools_includes = include_directories('.')

subdir('reference')
subdir('trial')
