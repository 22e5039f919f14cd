"""`python -m medspark`"""

from medspark.cli import main

main()
