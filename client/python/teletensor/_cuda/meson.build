foreach source : ['__init__.py', 'arguments.py', 'features.py', 'module.py', 'refusals.py', 'script.py', 'tensor_types.py']
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_cuda')
endforeach
