foreach source : ['__init__.py']
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_pacing')
endforeach
