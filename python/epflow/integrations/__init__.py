"""What joins epflow to transformers, accelerate and PEFT. Importing it imports none of them."""
