executable('tls-limit', 'tls_limit.cpp', dependencies: openssl)
