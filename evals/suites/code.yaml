# Runs code that the model writes, so it needs allow.generated_code in the site file, and bubblewrap on the host.
# The floor is not measured.
format: 1
tasks:
  - {name: code_humaneval, floor: 10%}
