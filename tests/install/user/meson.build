project('user', 'c')

executable('shared', 'layer.c', dependencies: dependency('mircuda', fallback: 'mircuda'))
executable('static', 'layer.c', dependencies: dependency('mircuda', static: true))
