python_package += fs.copyfile('sitecustomize.py')
python.install_sources('sitecustomize.py', subdir: 'teletensor/_startup')
