"""What joins epflow to transformers, accelerate, PEFT and engines. Importing it imports none."""
