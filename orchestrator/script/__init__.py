"""What runs inside the process of a script, whose Python may be older and lack this package.

So these files import only the standard library and each other, and keep to Python 3.8.
"""
