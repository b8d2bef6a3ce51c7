foreach source : [
  '__init__.py',
  'futures.py',
  'generation.py',
  'lead.py',
  'lightning.py',
  'stop_check.py',
  'surplus.py',
  'switch.py',
  'trainer.py',
]
  python_package += fs.copyfile(source)
  python.install_sources(source, subdir: 'teletensor/_pacing')
endforeach
