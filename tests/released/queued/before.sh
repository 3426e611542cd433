echo before >before.txt
