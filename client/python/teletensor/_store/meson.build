foreach source : ['__init__.py', 'entries.py', 'hub.py', 'loader.py', 'nests.py', 'saving.py']
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_store')
endforeach
