from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Item",
            [
                ("id", models.AutoField(auto_created=True, primary_key=True, verbose_name="ID")),
                ("name", models.CharField(max_length=40, unique=True)),
                ("count", models.IntegerField(default=0)),
                ("parent", models.ForeignKey("shop.item", null=True, on_delete=models.CASCADE)),
                ("data", models.JSONField(null=True)),
                ("at", models.DateTimeField(null=True)),
            ],
        ),
    )
