foreach source : ['__init__.py', 'flex.py', 'jagged.py', 'sparse.py']
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_layouts')
endforeach
