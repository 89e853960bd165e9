from checks import examples

examples("""
>>> import cart, invoice, pricing
>>> pricing.total_price([(2, 3), (1, 4)]), hasattr(pricing, "calc")
(10, False)
>>> cart.summary([(5, 2)]), invoice.amount_due([(10, 5)]), pricing.calc_tax(100)
("1 lines, 10 in all", 60, 20)
""")
