kind: epsilon_greedy
