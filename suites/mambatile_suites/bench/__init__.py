"""How fast is it? Measurements, stored through pytest-benchmark."""
