"""Records a rule's formula as a program, by calling it with placeholders."""
