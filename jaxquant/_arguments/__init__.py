"""What users pass, checked once and turned into canonical values."""
